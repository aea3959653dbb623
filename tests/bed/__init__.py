"""The test bed: builds and enters the lanes that tests/run.py runs the suite in."""
