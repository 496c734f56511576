"""`python -m policyrunner`."""

from policyrunner.cli.main import main

if __name__ == "__main__":
    main()
