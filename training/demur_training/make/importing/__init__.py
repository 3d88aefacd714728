"""`demur import`: from a model that was made elsewhere to a bundle. Only hub models need torch."""
