"""Reads records that came tokenized, with the masks and the packing of TRL and others."""

from typing import Any

import numpy as np

from msa_dist.parallel.layout import IGNORED_LABEL

MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask", "response_mask", "action_mask")
COLUMNS = ("input_ids", "labels", "attention_mask", "position_ids", *MASKS)
FIELDS = (*COLUMNS, "seq_lengths", "cu_seqlens")
_UNREAD = ("shift_labels", "loss_weights", "loss_weight", "loss_scale")


def documents_of(fields: dict[str, Any]) -> list[tuple[np.ndarray, np.ndarray | None]]:
    """The ids and labels of each document in the record, without padding. Raises a ValueError."""
    if unread := [key for key in _UNREAD if fields.get(key) is not None]:
        raise ValueError(f"{unread[0]!r} is not read: give unshifted 'labels', with -100 for no loss")
    if fields.get("label") is False or isinstance(fields.get("label"), list):
        raise ValueError(
            "its 'label' is not read: give 'labels', or remove a record that is not to be learned"
        )
    columns = {name: _numbers(name, fields[name]) for name in FIELDS if fields.get(name) is not None}
    ids = columns["input_ids"]
    for name in COLUMNS:
        if name in columns and len(columns[name]) != len(ids):
            raise ValueError(f"it has {len(ids)} input_ids but {len(columns[name])} {name}")
    labels = columns.get("labels")
    for name in columns.keys() & MASKS:
        if not np.isin(columns[name], (0, 1)).all():
            raise ValueError(f"{name!r} must be 1 for a token with a loss, and 0 for any other")
        labels = np.where(columns[name], ids if labels is None else labels, IGNORED_LABEL)

    mask, begins = columns.get("attention_mask", np.ones_like(ids)), np.zeros(len(ids) + 1, bool)
    if (mask < 0).any():
        raise ValueError("'attention_mask' must be 0 for padding, and 1 or a document's number for a token")
    real = np.flatnonzero(mask)
    for name in columns.keys() & {"seq_lengths", "cu_seqlens"}:
        ends = columns[name].cumsum() if name == "seq_lengths" else columns[name]
        if (np.diff(ends, prepend=0) < 0).any() or ends[-1:].sum() not in (len(ids), real[-1:].sum() + 1):
            raise ValueError(f"{name!r} does not add up to the {len(ids)} input_ids")
        begins[ends] = True
    begins[real[1:]] |= np.diff(mask[real]) != 0
    if "position_ids" in columns:
        steps = np.diff(columns["position_ids"][real])
        if (steps > 1).any():
            raise ValueError("'position_ids' must count up by 1 in each document")
        begins[real[1:]] |= steps < 1
    parts = np.split(real, np.flatnonzero(begins[real]))
    return [(ids[part], None if labels is None else labels[part]) for part in parts if len(part)]


def _numbers(name: str, values: Any) -> np.ndarray:
    allowed = {int, bool, float} if "mask" in name else {int}
    if not isinstance(values, list) or not set(map(type, values)) <= allowed:
        raise ValueError(f"{name!r} must be a flat list of integers")
    if "mask" in name and any(value % 1 for value in set(values)):
        raise ValueError(f"{name!r} must have whole numbers, such as 1 for a token and 0 for none")
    try:
        return np.array(values, dtype=np.int64)
    except OverflowError:
        raise ValueError(f"{name!r} has a number that is far too large") from None
