"""The registry of classifiers, by method name."""

from gapfield.core.methods.auto import Auto
from gapfield.core.methods.field import Efc, Gfc
from gapfield.core.methods.fwpd import Fwpd
from gapfield.core.methods.protocol import Classifier

METHODS: dict[str, type[Classifier]] = {"auto": Auto, "efc": Efc, "gfc": Gfc, "fwpd": Fwpd}
DEFAULT_METHOD = "auto"
