"""licences.py as a package of its own, which adds a resource to jobctl."""

import subprocess
import sys
import zipfile
from pathlib import Path

_METADATA = {
    "METADATA": "Metadata-Version: 2.1\nName: jobctl-licences\nVersion: 1.0\n",
    "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "RECORD": "",
    "entry_points.txt": """\
[jobctl.isolators]
licences = jobctl_licences:Licences
broken = jobctl_licences:Missing
stranger = builtins:dict
""",
}


def install(folder):
    """Make its wheel and have pip install it. Returns the folder to put on the path."""
    wheel, site = folder / "jobctl_licences-1.0-py3-none-any.whl", folder / "site"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.write(Path(__file__).with_name("licences.py"), "jobctl_licences.py")
        for name, text in _METADATA.items():
            archive.writestr(f"jobctl_licences-1.0.dist-info/{name}", text)
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"]
    subprocess.run([*pip, "install", "--no-index", "--target", site, wheel], check=True)
    return site
