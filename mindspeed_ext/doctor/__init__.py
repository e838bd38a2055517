"""What `mindspeed-ext doctor` checks."""
