"""The mathematics: the noise laws, a layer's mode, the formulas and the choice between them."""
