"""Tests of matching ImageNet's class names to DiT's labels."""

import pytest

from cfg_core.errors import InputError
from cfg_core.models.external.pipeline_classes import match_class_names

# The ImageNet labels that share a name with another label.
AMBIGUOUS_DESCRIPTIONS = {
    82: "ruffed grouse, partridge, Bonasa umbellus",
    86: "partridge",
    134: "crane",
    264: "Cardigan, Cardigan Welsh corgi",
    474: "cardigan",
    517: "crane",
    593: "harmonica, mouth organ, harp, mouth harp",
    594: "harp",
    638: "maillot",
    639: "maillot, tank suit",
    657: "missile",
    744: "projectile, missile",
}
ID2LABEL = {str(label): AMBIGUOUS_DESCRIPTIONS.get(label, f"class {label}, synonym {label}") for label in range(1000)}


def test_exact_match_takes_precedence_over_synonym():
    expected = [
        (82, "Ruffed_Grouse"),
        (86, "partridge"),
        (264, "Cardigan"),
        (474, "cardigan"),
        (594, "Harp"),
        (638, "maillot"),
        (639, "tank_suit"),
        (657, "missile"),
        (744, "projectile"),
    ]
    data_classes = sorted(name for _, name in expected)
    names = match_class_names(ID2LABEL, data_classes)
    assert [(label, name) for label, name in enumerate(names) if name in data_classes] == expected


@pytest.mark.parametrize("second_crane", ["crane", "crane2"])
@pytest.mark.parametrize("has_synonyms", [True, False])
def test_classes_consistent_with_their_indices_map_in_order(second_crane, has_synonyms):
    names = [description if has_synonyms else description.partition(",")[0] for description in ID2LABEL.values()]
    names[517] = second_crane
    assert match_class_names(ID2LABEL, names) == ()


def test_swapped_classes_prevent_mapping_in_order():
    names = list(ID2LABEL.values())
    names[517] = "crane2"
    names[0], names[1] = names[1], names[0]
    with pytest.raises(InputError, match=r"(?s)model\.classes.*crane2"):
        match_class_names(ID2LABEL, names)


@pytest.mark.parametrize("names", [["crane", "harp"], ["projectile", "projectile, missile"], ["unicorn"]])
def test_class_without_unique_label_is_rejected(names):
    with pytest.raises(InputError, match=rf"(?s)model\.classes.*{names[0]}"):
        match_class_names(ID2LABEL, names)
