"""Three sites of swarm.py train through a folder. One joins late, and one is killed.

python examples/swarm_demo.py [--epochs N]
"""

import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

# Several sites share this machine's cores. And they need not wait long for one that is killed.
VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    "HOROSIGN_SWARM_PATIENCE_SECONDS": "6",
}
LIMIT_SECONDS = 600


class Site:
    def __init__(self, folder: str, name: str, pause: float) -> None:
        script = Path(__file__).with_name("swarm.py")
        command = [sys.executable, str(script), folder, "--name", name, "--pause", str(pause)]
        self._name, self._progress, self._news = name, 0.0, threading.Condition()
        self.process = subprocess.Popen(
            [*command, *sys.argv[1:]],
            env=os.environ | VARIABLES,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._reader = threading.Thread(target=self._relay, daemon=True)
        self._reader.start()

    def _note(self, progress: float) -> None:
        with self._news:
            self._progress = progress
            self._news.notify_all()

    def _relay(self) -> None:
        for line in self.process.stdout or ():
            sys.stdout.write(f"{self._name:>8} | {line}")
            if "% of the run" in line:
                self._note(float(line.partition("%")[0]) / 100)
        self._note(1.0)

    def wait_for(self, progress: float) -> None:
        with self._news:
            self._news.wait_for(lambda: self._progress >= progress, LIMIT_SECONDS)

    def finish(self) -> None:
        if self.process.wait(LIMIT_SECONDS):
            sys.exit(f"the site '{self._name}' has failed")
        self._reader.join()


def main() -> None:
    sites: list[Site] = []
    with tempfile.TemporaryDirectory(prefix="horosign-swarm-") as folder:
        try:
            sites += [Site(folder, "desktop", 0.02), Site(folder, "rented", 0.02)]
            desktop, rented = sites
            desktop.wait_for(0.2)
            print("Starting a slower site.", flush=True)
            sites.append(laptop := Site(folder, "laptop", 0.06))
            desktop.wait_for(0.6)
            print("Killing the site 'rented'.", flush=True)
            rented.process.kill()
            desktop.finish()
            laptop.finish()
        finally:
            for site in sites:
                site.process.kill()
                site.process.wait()
        print(flush=True)
        subprocess.run([sys.executable, "-m", "horosign.swarm", "status", folder], check=True)


if __name__ == "__main__":
    main()
