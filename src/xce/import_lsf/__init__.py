"""`xce import-lsf`: converts an LSF site's configuration files to an xce.toml."""

from xce.import_lsf.convert import Imported, import_lsf
from xce.import_lsf.settings import Note

__all__ = ["Imported", "Note", "import_lsf"]
