"""gpu-manager: gives the cards of one node to its containers, and watches how they are used."""

import vcuda  # noqa: F401 (it keeps this package's released module names importable)
