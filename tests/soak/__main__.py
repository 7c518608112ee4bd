"""The long soak: python -m tests.soak"""

import argparse
import contextlib
import os
import pathlib
import shutil
import signal
import sys
import tempfile
import time

from tests.soak.trial import PROCESSES, soak
from tests.support import bucket


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--replicas", action="store_true", help="make each process a slice with the whole state"
    )
    parser.add_argument("--s3", action="store_true", help="keep the run in SeaweedFS, on loopback")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    started, scratch = time.monotonic(), pathlib.Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"Working in {scratch}, which stays if the soak fails.")
    bucket.hide_aws_settings()
    with contextlib.ExitStack() as stack:
        storage, slices = None, PROCESSES if arguments.replicas else 1
        if arguments.s3:
            (scratch / "server").mkdir()
            server = bucket.seaweedfs(f"{sys.prefix}/seaweedfs/bin/weed", scratch / "server")
            os.environ.update(bucket.s3_environment(stack.enter_context(server)))
            storage = f"s3://{bucket.BUCKET}/soak"
        print(soak(scratch, arguments.faults, arguments.seed, None, storage, slices))
    shutil.rmtree(scratch)
    print(f"It took {(time.monotonic() - started) / 60:.0f} minutes.")


if __name__ == "__main__":
    main()
