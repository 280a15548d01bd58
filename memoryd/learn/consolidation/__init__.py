"""The nightly job: review, expiry, condensing and the profile."""
