"""Programs that do not behave in a job as others do: launchers, packaged apps and console hosts."""
