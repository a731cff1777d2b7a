from ray_epd.actors.engine import failure_diagnosis
from ray_epd.configs.plain_text import plain, table

FROM_SERVE = """The deployment failed to start. Error:
\x1b[36mray::ServeReplica:epd:Fleet.initialize()\x1b[39m (pid=7, ip=127.0.0.1, repr=<Replica object at 0x7f>)
  File "/a/replica.py", line 1, in initialize
    raise RuntimeError(traceback.format_exc()) from None
RuntimeError: Traceback (most recent call last):
  File "/a/b.py", line 2, in start
    await self.load(
          ^^^^^^^^^^
KeyError: 'x'

During handling of the above exception, another exception occurred:

Traceback (most recent call last):
  File "<string>", line 3, in <module>
ValueError: two mistakes:
  one
  two
"""


def test_of_a_traceback_only_the_exceptions_stay():
    lines = ["The deployment failed to start. Error:", "RuntimeError:", "KeyError: 'x'", "ValueError: two mistakes:"]
    assert plain(FROM_SERVE).splitlines() == [*lines, "  one", "  two"]


def test_an_engines_error_has_no_colour_or_frames(tmp_path, monkeypatch):
    (path := tmp_path / "log").touch()
    monkeypatch.setattr(failure_diagnosis, "_LOGS", (path,))
    log = failure_diagnosis.EngineLog()
    path.write_text("\x1b[0;36m(EngineCore pid=1)\x1b[0;0m \x1b[31mValueError: no \x1b[1mroom\x1b[0m\n")
    assert (
        log.first_error() == failure_diagnosis.root_cause(ValueError("\x1b[31mno room\x1b[0m")) == "ValueError: no room"
    )


def test_a_table_is_left_aligned_up_to_the_column_that_is_named():
    rows = [("role", "busy"), ("encoder", 7)]
    assert table(rows) == "role     busy\nencoder  7"
    assert table(rows, right_from=1) == "role     busy\nencoder     7"
