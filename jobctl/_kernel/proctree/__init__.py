"""The "posix" mechanism: following a tree where no kernel object can be had."""
