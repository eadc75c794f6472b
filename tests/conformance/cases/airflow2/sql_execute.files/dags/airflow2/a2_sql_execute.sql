create table sale (day text, n int);
-- one row for the day; one for another
insert into sale values ('{{ ds }}', {{ params.n }}), ('2023-01-01', 9);
