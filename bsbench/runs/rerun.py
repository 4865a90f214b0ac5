"""`force=true`: the old result stays until the new one is whole. Call these under the lock."""

import shutil

from bsbench.progress import note
from bsbench.runs.folder import RunFolder


def adopt_finished_rerun(folder: RunFolder) -> bool:
    """Put a finished rerun in the old run's place. Safe to repeat after a crash at any point."""
    outgoing = folder.path.with_name(f".{folder.path.name}.replaced")
    adopted = folder.rerun.has_result()
    if adopted:
        if folder.path.exists():
            shutil.rmtree(outgoing, ignore_errors=True)
            folder.path.rename(outgoing)
        folder.rerun.path.rename(folder.path)
        note("The forced run has replaced the earlier result.")
    shutil.rmtree(outgoing, ignore_errors=True)
    return adopted
