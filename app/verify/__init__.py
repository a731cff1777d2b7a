"""`epd verify`. The proxy plans the checks (`plan`), runs them (`run`) and judges them; `command` shows the report."""
