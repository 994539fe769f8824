"""`python -m functrain.gpu_check`: tries functrain on a GPU. No name here is public."""
