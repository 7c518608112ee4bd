"""What the soak sets up before its job starts: a way to hang it, data with spikes, and a small disk."""

import contextlib
import json
import shutil
import subprocess

# In every process of the job, SIGUSR2 makes the loop hang. A save has a deadline of its own, so not there.
HANG = """
import os, signal, threading, time, traceback

def hang(number, frame):
    if any("/checkpointing/" in x.f_code.co_filename for x, _ in traceback.walk_stack(frame)):
        threading.Timer(0.01, os.kill, (os.getpid(), number)).start()
    else:
        time.sleep(10**6)

signal.signal(signal.SIGUSR2, hang)
"""


def write_corpus(file, dice):
    """Documents that count, which the model soon learns. A few are noise, and make its loss spike."""
    documents = [[(start + x) % 40 for x in range(8 + start % 16)] for start in range(40)] * 100
    documents += [[dice.randrange(50, 250) for _ in range(16)] for _ in range(3)]
    file.write_text("".join(json.dumps({"text": tokens}) + "\n" for tokens in documents))
    return file


@contextlib.contextmanager
def small_disk(folder, faults):
    """Mounts a file system that can be filled, if we may. It has room for the damaged steps, which stay."""
    folder.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", f"size={64 + faults // 4}m", "tmpfs", folder]
    mounted = bool(shutil.which("mount")) and subprocess.run(command, capture_output=True).returncode == 0
    try:
        yield mounted
    finally:
        if mounted:
            subprocess.run(["umount", "-l", folder], check=True)
