from hypothesis import settings

# Here and not in conftest.py, because some files also run without that.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")
