"""Finds where the methods in a section had unequal epochs, searches or memory."""

from collections.abc import Callable, Sequence

from cljax.config.registry import built_in_methods
from cljax.reporting.groups import Group, Section, bucket
from cljax.reporting.tables import some_of

# Memories count as equal up to this ratio. Stored logits add 5% to a buffer, which papers ignore.
_MEMORY_RATIO = 1.1


def cautions(section: Section) -> list[str]:
    """Returns one sentence for each way in which the section's comparison is unfair."""
    groups = [group for group in section.groups if not group.is_joint]
    trained = [group for group in groups if trains(group)]
    found = [_unequal("Unequal epochs", trained, epochs_of)]
    if any(group.looked_at_test_data for group in groups):
        found.append(
            "The marked runs chose their epochs on the images that score them, so their accuracy "
            "is too high."
        )

    def search_size(group: Group) -> str:
        # The groups of a validation section are themselves the settings that were tried.
        count = section.count_variants(group) if section.is_validation else group.settings_tried
        if count is None:
            return "no search on record"
        return "1 setting" if count == 1 else f"{count} settings"

    found.append(_unequal("Unequal searches", groups, search_size))
    for size in section.buffers or [None]:
        kept = [g for g in groups if g.buffer in (size, None) and g.count("memory_bytes")]
        sizes = [group.count("memory_bytes") or 0 for group in kept]
        if sizes and max(sizes) > _MEMORY_RATIO * min(sizes):
            title = "Unequal memory" + (f" at buffer {size}" if size else "")
            found += [_unequal(title, kept, lambda g: f"{g.count('memory_bytes'):,} bytes")]
    return list(filter(None, found))


def _unequal(title: str, groups: Sequence[Group], amount: Callable[[Group], str]) -> str:
    """Lists which methods had which amount. Returns "" if all had the same, or if there is one."""
    alike = bucket(groups, amount)
    names = [list(dict.fromkeys(group.method for group in each)) for each in alike]
    if len(alike) < 2 or len({name for each in names for name in each}) < 2:
        return ""
    parts = (
        f"{amount(each[0])} for {some_of(who, 6)}" for each, who in zip(alike, names, strict=True)
    )
    return f"{title}: {'; '.join(parts)}."


def trains(group: Group) -> bool:
    """Returns whether the group's method trains by gradient steps, and so has epochs."""
    entry = built_in_methods().get(group.settings["method.name"])
    return entry is None or entry.uses_epochs


def epochs_of(group: Group) -> str:
    """Describes the epochs per task, including those of extra stages such as a pretext task."""
    fields = group.settings.items()
    further = {k: v for k, v in fields if v and k.endswith("_epochs") and "warmup" not in k}
    named = "".join(f", {path.rpartition('.')[2]}={count}" for path, count in further.items())
    return f"{group.settings.get('train.epochs', 1):g}{named}"
