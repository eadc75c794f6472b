select 'search path'
