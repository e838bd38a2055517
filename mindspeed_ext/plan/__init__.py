"""What `mindspeed-ext plan` reads, computes and shows. It needs no torch."""
