import sys

from bench.worlds.survey import main

if __name__ == "__main__":  # worker processes may import this file again
    sys.exit(main(sys.argv[1:]))
