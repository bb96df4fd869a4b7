"""Tasks for a worker process that need no torch."""

import os
import time

from ckpttool._run.workers.launch import cleaning_up


def half_write(path, member, device, progress):
    with cleaning_up():
        try:
            path.touch()
            progress.start("writing", None)
            time.sleep(600)
        finally:
            path.unlink()


def visible_cards(member, device, progress):
    return os.environ["CUDA_VISIBLE_DEVICES"]
