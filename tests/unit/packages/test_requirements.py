"""Requirements files are read as pip reads them, and what cannot apply to Windward is left out."""

import functools
from http.server import SimpleHTTPRequestHandler

import pytest

from windward.model.errors import WindwardError
from windward.packages.requirements import Requirements
from windward.packages.selection import PackageSelection

from support import servers

FILE = """\
# 요구 사항
--extra-index-url https://packages.example/simple
pandas==2.2.3 \\
    --hash=sha256:aa \\
    --hash=sha256:bb
    # via a tool

Requests[socks] >=2 ; python_version >= "3"  # why
lib @ https://packages.example/lib.zip#sha256=cc
./vendor/tool
-e ./project[dev]
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content, **others):
        for name, text in others.items():
            (tmp_path / f"{name}.txt").write_text(text)
        (tmp_path / "r.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
        requirements = Requirements()
        requirements.add_file("r.txt")
        return requirements

    return read


def select(requirements):
    return PackageSelection(requirements, {}, {"python_version": "3.12"})


def texts(entries):
    return [entry.text for entry in entries]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp949"])
def test_a_file_reads_the_same_however_it_was_saved(read, encoding, newline):
    found = read(FILE.replace("\n", newline).encode(encoding))

    assert [(entry.line, entry.name, entry.text) for entry in found.wanted] == [
        (3, "pandas", "pandas==2.2.3"),
        (8, "requests", 'Requests[socks] >=2 ; python_version >= "3"'),
        (9, "lib", "lib @ https://packages.example/lib.zip#sha256=cc"),
        (10, "", "./vendor/tool"),
        (11, "", "-e ./project[dev]"),
    ]
    assert found.wanted[0].hashes == ("sha256:aa", "sha256:bb")
    assert found.options == [("--extra-index-url", "https://packages.example/simple")]


def test_nested_files_are_found_beside_the_file_or_the_url_that_names_them(read, tmp_path, monkeypatch):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/base.txt").write_text("a\n--constraint=pins.txt")
    (tmp_path / "more/pins.txt").write_text("a==1")
    (tmp_path / "more/served-2.txt").write_text("b==2\n-r pins.txt")
    monkeypatch.setenv("VERSION", "2")
    with servers.http(functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)) as url:
        found = read(f'-r more/base.txt\n--constraint "{url}/more/served-${{VERSION}}.txt"')
        with pytest.raises(WindwardError, match=r"line 1: http://\*\*\*@.*cannot be read: 404") as error:
            read(f"-c {url.replace('://', '://me:hunter2@')}/missing.txt")

    assert (texts(found.wanted), texts(found.constraints)) == (["a"], ["a==1", "b==2", "a==1"])
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pandas=2.2", "'pandas=2.2' is not a requirement"),
        ("pandas 2.2", "'pandas 2.2' is not a requirement"),
        ("--upgrade", "unrecognized arguments: --upgrade"),
        ("-r missing.txt", "missing.txt cannot be read: No such file"),
        ("-r ./r.txt", "./r.txt includes itself"),
        ("lib==${NOT_SET_ANYWHERE}", "the environment variable NOT_SET_ANYWHERE is not set"),
    ],
)
def test_a_wrong_line_is_named(read, line, message):
    with pytest.raises(WindwardError) as error:
        read(f"requests\n{line}")
    assert str(error.value).startswith(f"r.txt, line 2: {message}")


def test_airflow_is_replaced_by_what_its_extras_stand_for(read):
    selection = select(
        read(
            "Apache_Airflow[cncf.kubernetes,gcp,statsd,password,amazn]==2.10.5 ; python_version == '3.12'\n"
            "apache-airflow[mysql]==2.7.3 ; python_version < '3.12'\n"
            "apache-airflow-providers-standard==1.0.0\napache-airflow-providers-fab==1.5.2\nwindward[postgres]"
        )
    )

    providers = [f"apache-airflow-providers-{name}" for name in ("cncf-kubernetes", "google")]
    assert texts(selection.wanted) == [*providers, "statsd"]
    assert "apache-airflow-providers-ftp" in texts(selection.implied)
    assert "psycopg" in [entry.name for entry in selection.windward]
    assert len(selection.notes) == 5
    assert "'amazn' (r.txt, line 1): Windward does not know it. Did you mean 'amazon'?" in selection.notes[1]


def test_only_the_constraints_that_windward_cannot_follow_are_dropped(read):
    mine = "SQLAlchemy<2\nrequests==2.32.0\nclick>8.3.1,<8.4\napache-airflow-core==3.0.0\npandas==2.1.4"
    assert texts(select(read("-c mine.txt", mine=mine)).constraints) == [
        "requests==2.32.0",
        "click>8.3.1,<8.4",
        "pandas==2.1.4",
    ]


def test_a_list_of_a_whole_airflow_environment_leaves_windwards_libraries_unpinned(read):
    frozen = "SQLAlchemy==1.4.54\nconnexion==2.14.2\npandas==2.1.4\nlockfile==0.12\npython-daemon==3\nsetproctitle==1"
    assert texts(select(read(frozen)).wanted)[:2] == ["SQLAlchemy", "pandas==2.1.4"]
    with_validator = select(read(f"{frozen}\nemail_validator==1.3.1"))
    assert texts(with_validator.entries_for({"email-validator"})) == ["email_validator", "email-validator>=2"]
    assert texts(select(read("SQLAlchemy==1.4.54")).wanted) == ["SQLAlchemy==1.4.54"]
