import gc
import weakref

import jaxllama
from jaxllama.quick_import import without_collecting


class Cycle:
    def __init__(self):
        self.itself = self


def test_using_the_packages_names_keeps_no_garbage_alive():
    references = []
    for _ in range(20_000):
        references.append(weakref.ref(Cycle()))
        assert jaxllama.Error
    assert sum(reference() is not None for reference in references) < 10_000


def test_overlapping_pauses_leave_the_collector_on():
    first, second = without_collecting(), without_collecting()
    first.__enter__()
    second.__enter__()
    assert not gc.isenabled()
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert gc.isenabled()
