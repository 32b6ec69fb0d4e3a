"""`uv run` for a machine that may have neither uv nor Python 3.15. Any Python from 3.8 on can start it.

python run.py ictlens demo
python run.py --extra dev pytest

uv finds Python 3.15 or fetches it, installs what uv.lock lists into .venv, and runs the command there.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent


def find_uv() -> str:
    """The uv on the PATH, or else one from PyPI that is kept in .uv/."""
    scripts = str(ROOT / ".uv" / ("Scripts" if os.name == "nt" else "bin"))
    found = shutil.which("uv") or shutil.which("uv", path=scripts)
    if found:
        return found
    print("Installing uv into .uv/, and then the project into .venv/.", flush=True)
    subprocess.run([sys.executable, "-m", "venv", str(ROOT / ".uv")], check=True)
    subprocess.run([str(Path(scripts, "python")), "-m", "pip", "install", "-q", "--only-binary=uv", "uv"], check=True)
    return str(Path(scripts, "uv"))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    # Many containers forbid bytecode files, so that every start would compile torch again. Keep them apart.
    if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
        os.environ.setdefault("PYTHONPYCACHEPREFIX", str(ROOT / ".uv" / "bytecode"))
    try:
        sys.exit(subprocess.call([find_uv(), "run", "--frozen", "--project", str(ROOT), *sys.argv[1:]]))
    except subprocess.CalledProcessError:
        sys.exit("uv could not be installed; see https://docs.astral.sh/uv/getting-started/installation/")
    except KeyboardInterrupt:
        sys.exit(130)
