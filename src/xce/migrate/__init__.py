"""From an LSF site's configuration files to an xce.toml."""

from xce.migrate.convert import Imported, import_lsf
from xce.migrate.settings import Note

__all__ = ["Imported", "Note", "import_lsf"]
