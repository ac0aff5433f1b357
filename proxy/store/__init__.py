"""Where deliveries, endpoints and the keys of `deduplicate` are kept: a SQLite file, or PostgreSQL.

    store -> adding, claiming, settling, finding, removing, endpoints, answers
          -> transaction -> database

Each statement is written once, for PostgreSQL. `sqlite` translates the little that differs.
"""
