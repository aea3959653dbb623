"""multiprocessing's workers in a job. All that touches its private names is here."""
