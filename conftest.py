pytest_plugins = ["pgweir.testing", "tests.fixtures"]
