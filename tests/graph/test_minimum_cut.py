import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from onnxfit.graph.minimum_cut import cheapest_choice

ITEMS = "abcdef"
members = st.lists(st.sampled_from([*ITEMS, True, False]), min_size=2, max_size=4)


def cost(chosen, savings, ties):
    def is_chosen(member):
        return member if isinstance(member, bool) else member in chosen

    casts = sum(price for group, price in ties if len(set(map(is_chosen, group))) > 1)
    return casts + sum(saving for item, saving in savings.items() if item not in chosen)


@settings(max_examples=300)
@given(
    st.fixed_dictionaries(dict.fromkeys(ITEMS, st.integers(0, 6))),
    st.lists(st.tuples(members, st.integers(1, 9)), max_size=9),
)
def test_the_cut_is_the_cheapest_of_all(savings, ties):
    subsets = [set(c) for n in range(7) for c in itertools.combinations(ITEMS, n)]
    least = min(cost(subset, savings, ties) for subset in subsets)
    assert cost(cheapest_choice(savings, ties), savings, ties) == least


def test_a_draw_leaves_the_item_out():
    assert cheapest_choice({"a": 6}, [(["a", False], 6)]) == set()
