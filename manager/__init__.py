"""gpu-manager: gives the cards of one node to its containers, and watches how they are used."""
