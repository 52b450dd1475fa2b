"""Call MODULE.FUNCTION with a JSON list of arguments, and print its result as JSON."""

import importlib
import json
import sys

module, function = sys.argv[1].split(".")
print(json.dumps(getattr(importlib.import_module(f"{__package__}.{module}"), function)(*json.loads(sys.argv[2]))))
