"""Following and measuring a tree of processes from outside, for a recording or a "posix" job.

The sampling process loads this folder without the rest of jobctl, so that it starts quickly. So
nothing here imports from above. Nothing here signals a process either.
"""
