"""`python -m despina`."""

from despina.cli import main

if __name__ == "__main__":
    main()
