"""Unpack conda-forge packages: python conda.py FOLDER PLATFORM SPEC..."""

import asyncio
import os
import sys

from rattler import Platform, VirtualPackage, install, solve


async def main(folder: str, platform: str, *specs: str) -> None:
    native = platform == "native"
    target = Platform.current() if native else Platform(platform)
    records = await solve(
        ["conda-forge"],
        specs,
        platforms=[target, "noarch"],
        virtual_packages=VirtualPackage.detect() if native else [],
    )
    await install(records, folder, platform=target, show_progress=False)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
    os._exit(0)  # Rattler's own threads are still running, and need not meet Python's shutdown.
