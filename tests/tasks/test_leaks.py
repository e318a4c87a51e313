import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image as Pillow

from atoll import Image, Task
from atoll.tasks.leaks import HashedTask, first_copies, training_duplicates

RED, BLUE = (Image.of(Pillow.new("RGB", (2, 2), colour)) for colour in ("red", "blue"))


def task(prompt, *images, **data):
    return Task(str(prompt), prompt, data, images)


def leaks(train, held_out):
    (twin,) = training_duplicates(
        [HashedTask(each, repr(each)) for each in train], [HashedTask(held_out, repr(held_out))]
    )
    return twin is not None


def chat(content):
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": content}]


@pytest.mark.parametrize(
    ("train", "held_out", "leak"),
    [
        ([task("Add 2 and 2", answer=4, split="train")], task("add 2\nand 2 ", answer="4", split="test"), True),
        ([task("Add 2 and 2")], task(chat("Add 2 and 2")), True),
        ([task("Add 2 and 2")], task("Add 2 and 3"), False),
        ([task("Add 2 and 2", answer=4)], task("Add 2 and 2", answer=4.0), True),
        ([task("Add 2 and 2.", answer="4")], task("Add $2$ and 2.0", Answer="Two and two\n#### 4.00"), True),
        ([task("Ten cubed?", answer="1,000")], task("\uff34en cubed", answer=1e3), True),
        ([task("Capital?", answer="Rome")], task("Capital?", answer=" rome."), True),
        ([task("Pick", choices=["x", "y"], answer="A")], task("Pick", choices=["y", "x"], answer=1), True),
        ([task("Mend it", files={"a": "1\n", "b": ""})], task("Mend it", files={"b": "", "a": "1\r\n"}), True),
        ([task("Win", level=1), task("Win", level=2)], task("Win", level="2.0", split="test"), True),
        ([task("3 - 1")], task("3 + 1"), False),
        ([task("What is 3")], task("What is 3!"), False),
        ([task("Guess", answer=4)], task("Guess", answer=40), False),
        ([task("Mend it", files={"a": "1"})], task("Mend it", files={"a": "2"}), False),
        ([task("Win", level=1), task("Win", level=2)], task("Win", level=3), False),
        ([task("Win", level=1), task("Win", level=2)], task("Win", level=2), True),
        ([task("Which colour?", RED)], task("Which colour?", BLUE), False),
        (
            [task("Which colour?", RED), task("Which colour?", BLUE)],
            task(chat([{"type": "image", "image": BLUE}, {"type": "text", "text": "which colour?"}])),
            True,
        ),
    ],
)
def test_what_makes_two_tasks_one(train, held_out, leak):
    assert leaks(train, held_out) == leak


@given(st.lists(st.text("abc", min_size=1), min_size=1), st.sampled_from([" ", "\r\n", "\t ", "\xa0"]))
def test_spelling_hides_no_leak_and_a_word_more_is_none(words, space):
    train = [task(" ".join(words), row=1)]
    assert leaks(train, task(space.join(words).upper() + space, row=2))
    assert not leaks(train, task(" ".join([*words, "d"]), row=1))


@pytest.mark.parametrize(
    ("tasks", "first"),
    [
        ([task("Add", answer=4, n=1), task("Take", answer=4), task("add ", answer="4.0", n=2)], [0, 1, 0]),
        ([task("Win", level=1), task("Win", level=2), task("Win", level=1.0, source="b")], [0, 1, 0]),
        ([task("Mend it", check="a"), task("Mend it", check="b"), task("Mend it", check="a", n=2)], [0, 1, 0]),
        ([task("Which colour?", RED, answer=1), task("Which colour?", BLUE, answer=1)], [0, 1]),
    ],
)
def test_copies(tasks, first):
    assert first_copies([HashedTask(each, repr(each)) for each in tasks]) == first


def review(number):
    return [{"role": "system", "content": f"Review {number}"}, {"role": "user", "content": "Is it kind?"}]


@pytest.mark.parametrize(
    "made",
    [
        lambda n: HashedTask(task("Can it be solved?", board=n, answer=n % 2), str(n), only_prompt=False),
        lambda n: HashedTask(task(review(n), answer=n % 2), str(n)),
    ],
)
def test_tasks_that_share_a_question_and_an_answer_may_still_differ(made):
    train, held_out = [*map(made, range(4))], [*map(made, range(4, 8)), made(0)._replace(content_hash="renamed")]
    assert first_copies(held_out) == [0, 1, 2, 3, 4]
    assert training_duplicates(train, held_out) == [None] * 4 + [train[0].task]
