"""Write a config file from a few words, such as "vit:2,tp2 gpt:4,pp2"."""

import json

KEYS = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
    "span": "span",
    "ahead": "run_ahead",
}


def entries(words):
    """Beside degrees, a sub-model takes `frozen`, `main`, and `<a+b` for its inputs.

    In place of a size, it may name the sub-model whose ranks it shares.
    """
    listed = []
    for word in words.split():
        name, _, rest = word.partition(":")
        size, *options = rest.split(",")
        entry = {"name": name} | ({"world_size": int(size)} if size.isdigit() else {"shares": size})
        for option in options:
            if option.startswith("<"):
                entry["inputs"] = option[1:].split("+")
            elif option in ("frozen", "main"):
                entry[{"frozen": "forward_only", "main": "main_dp"}[option]] = True
            else:
                entry[KEYS[option[:-1]]] = int(option[-1])
        listed.append(entry)
    return listed


def write(folder, words, **extras):
    """`extras` adds keys to the entry of that name."""
    listed = [entry | extras.get(entry["name"], {}) for entry in entries(words)]
    folder.mkdir(exist_ok=True)
    path = folder / "models.json"
    path.write_text(json.dumps({"model_config": listed}, indent=1))
    return str(path)


def world_size(words):
    return sum(entry.get("world_size", 0) for entry in entries(words))
