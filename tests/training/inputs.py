"""Reading what a model is given."""

import numpy as np


def predictions_in(inputs):
    """For each label that a model is given, a hash of it and of the tokens that it is predicted from."""
    found = []
    for line, (ids, labels) in enumerate(zip(inputs["input_ids"], inputs["labels"], strict=True)):
        ids, labels, places = np.asarray(ids), np.asarray(labels), np.arange(len(ids))
        for query in np.flatnonzero(labels[1:] != -100):
            if "tree_ends" in inputs:
                seen = query < np.asarray(inputs["tree_ends"][line])
            elif "position_ids" in inputs:
                seen = places >= query - int(inputs["position_ids"][line][query])
            else:
                seen = np.asarray(inputs["attention_mask"][line]) == 1
            found.append(hash((*ids[seen & (places <= query)].tolist(), int(labels[query + 1]))))
    return found
