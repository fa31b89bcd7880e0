"""A serialised Fiddle config as plain data. Nothing that it names is imported."""

import json
import re
from pathlib import Path
from typing import Any


def read_fiddle(path: Path) -> Any:
    """Sequences become lists, other containers dicts, and Python objects their names."""
    stored = json.loads(path.read_bytes())
    shared: dict[str, Any] = {}

    def plain(node: dict[str, Any]) -> Any:
        match node["type"]:
            case "leaf":
                return node["value"]
            case "pyref":
                return node["name"]
            case "ref":
                if node["key"] not in shared:
                    shared[node["key"]] = plain(stored["objects"][node["key"]])
                return shared[node["key"]]
            case {"name": "list" | "tuple"}:
                return [plain(item) for _, item in node["items"]]
        # A key looks like Attr(name='task') or Key(key='kwargs').
        return {
            re.sub(r"^\w+\(\w+='|'\)$", "", key): plain(item)
            for key, item in node["items"]
        }

    return plain(stored["root"])
