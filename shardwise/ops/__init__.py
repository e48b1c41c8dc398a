"""The ops, a folder for each family. Importing a file registers its ops and their rules."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
