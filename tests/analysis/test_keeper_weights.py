from tfleak.analysis.model.keepers import KeeperHistory
from tfleak.recording.events import Keeper, Reference


def sighting(sample, items, size):
    reference = Reference("figures", "global")
    return sample, Keeper(1, reference, "list", size, items=items, native_bytes=size)


def test_a_scan_that_ran_out_of_time_weighs_a_keeper_only_if_it_saw_whole_items():
    finished = sighting(10, items=6, size=30)
    partial = sighting(40, items=36, size=60)
    whole = sighting(40, items=36, size=170)
    assert KeeperHistory([finished, partial], [], finished_scans={10}).weighed == finished
    assert KeeperHistory([finished, whole], [], finished_scans={10}).weighed == whole
