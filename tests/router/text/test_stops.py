from hypothesis import given, settings
from hypothesis import strategies as st

from lorikeet_router.text.stops import StopMatcher


def cut_slowly(text, stops, keep):
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end if keep else end - max(lengths)], True
    return text, False


@settings(derandomize=True, database=None, deadline=None, max_examples=500)
@given(
    pieces=st.lists(st.text("ab世", max_size=4), max_size=8),
    stops=st.lists(st.text("ab世", min_size=1, max_size=4), max_size=3),
    keep=st.booleans(),
)
def test_the_text_ends_at_the_same_place_however_it_is_split(pieces, stops, keep):
    matcher = StopMatcher(stops, keep=keep)
    sent = "".join(matcher.add(piece) for piece in pieces if not matcher.stopped) + matcher.flush()
    assert (sent, bool(matcher.stopped)) == cut_slowly("".join(pieces), stops, keep)


def test_only_a_possible_beginning_is_held_back():
    matcher = StopMatcher(["END"], keep=False)
    assert [matcher.add(piece) for piece in ["aE", "N", "Eb", "EN"]] == ["a", "", "ENEb", ""]
    assert matcher.flush() == "EN"


def test_nothing_is_held_back_when_the_stop_string_stays():
    matcher = StopMatcher(["END"], keep=True)
    assert [matcher.add(piece) for piece in ["aE", "N", "Ding"]] == ["aE", "N", "D"]


def cut_with_special_tokens(tokens, stops, keep):
    characters = [(character, not special) for piece, special in tokens for character in piece]

    def text_of(part):
        return "".join(character for character, is_text in part if is_text)

    count = 0
    for piece, _ in tokens:
        count += len(piece)
        seen = characters[:count]
        text, spelled = text_of(seen), "".join(character for character, _ in seen)
        found = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        for stop in filter(spelled.__contains__, stops):
            at = spelled.find(stop)
            found.append((len(text_of(seen[: at + len(stop)])), len(text_of(seen[:at]))))
        if found:
            return text[: min(found)[0 if keep else 1]], True
    return text_of(characters), False


@settings(derandomize=True, database=None, deadline=None, max_examples=500)
@given(
    tokens=st.lists(st.tuples(st.text("ab<", max_size=3), st.booleans()), max_size=8),
    stops=st.lists(st.text("ab<", min_size=1, max_size=4), max_size=3),
    keep=st.booleans(),
)
def test_a_stop_string_matches_in_across_and_around_special_tokens(tokens, stops, keep):
    matcher, sent = StopMatcher(stops, keep=keep), ""
    for piece, special in tokens:
        if not matcher.stopped:
            sent += matcher.add("", piece) if special else matcher.add(piece)
    assert (sent + matcher.flush(), bool(matcher.stopped)) == cut_with_special_tokens(tokens, stops, keep)
