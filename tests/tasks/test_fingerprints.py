"""Fingerprints recognise exactly the tasks that the comparison of whole tasks does."""

from hypothesis import given
from hypothesis import strategies as st

from atoll import Task
from atoll.tasks.leaks import HashedTask, fingerprint, has_fingerprint_among, training_duplicates

COLUMNS = {"answer": st.sampled_from([1, "1.0", 2]), "level": st.integers(0, 1), "source": st.integers(0, 1)}
TASKS = st.builds(
    lambda prompt, data, only_prompt: HashedTask(Task("id", prompt, data), repr((prompt, data)), only_prompt),
    st.sampled_from(["Add 1", "add  1.", "Win"]),
    st.fixed_dictionaries({}, optional=COLUMNS),
    st.booleans(),
)


@given(st.lists(TASKS, max_size=3), st.lists(TASKS, min_size=1, max_size=3))
def test_they_agree_with_training_duplicates(train, held_out):
    expected = [task is not None for task in training_duplicates(train, held_out)]
    assert has_fingerprint_among([fingerprint(task) for task in train], held_out) == expected
