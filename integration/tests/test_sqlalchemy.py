"""SQLAlchemy's ORM, over psycopg and over asyncpg."""

import asyncio
from collections.abc import Callable

import pytest
from sqlalchemy import Connection, Enum, ForeignKey, create_engine, func, inspect, select
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship

from harness.database import CLIENTS, Database, concurrently

Work = Callable[[Connection, int], None]
Runner = Callable[[Work, int], None]


class Base(DeclarativeBase):
    pass


class Author(Base):
    __tablename__ = "authors"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)
    royalties: Mapped[int] = mapped_column(default=0)
    books: Mapped[list["Book"]] = relationship(order_by="Book.id")


class Book(Base):
    __tablename__ = "books"
    id: Mapped[int] = mapped_column(primary_key=True)
    author_id: Mapped[int] = mapped_column(ForeignKey("authors.id"))
    state: Mapped[str] = mapped_column(Enum("draft", "printed", name="state"), default="draft")
    details: Mapped[dict] = mapped_column(JSONB)


@pytest.fixture(params=["psycopg", "asyncpg"])
def run(db: Database, request: pytest.FixtureRequest) -> Runner:
    """Runs work on so many connections of one engine at once, with the tables in place."""
    url = db.url(f"postgresql+{request.param}")

    def in_threads(work: Work, clients: int) -> None:
        def serve(client: int) -> None:
            with engine.connect() as connection:
                work(connection, client)

        engine = create_engine(url)
        try:
            concurrently(serve, clients)
        finally:
            engine.dispose()

    async def in_tasks(work: Work, clients: int) -> None:
        async def serve(client: int) -> None:
            async with engine.connect() as connection:
                await connection.run_sync(work, client)

        engine = create_async_engine(url)
        try:
            await asyncio.gather(*map(serve, range(clients)))
        finally:
            await engine.dispose()

    def create_tables(connection: Connection, _: int) -> None:
        Base.metadata.create_all(connection)
        connection.commit()

    run = in_threads if request.param == "psycopg" else lambda work, clients: asyncio.run(in_tasks(work, clients))
    run(create_tables, 1)
    return run


def test_units_of_work_savepoints_and_streamed_results(db: Database, run: Runner) -> None:
    def work(connection: Connection, client: int) -> None:
        for n in range(6):
            with Session(connection) as session:
                details = [{"client": client, "volume": volume} for volume in range(5)]
                author = Author(name=f"{client}-{n}", books=[Book(details=each) for each in details])
                session.add(author)
                with pytest.raises(IntegrityError), session.begin_nested():
                    session.add(Author(name=author.name))
                session.commit()
                assert [book.details for book in author.books] == details
                own = select(Book).where(Book.details["client"].as_integer() == client)
                assert len(list(session.scalars(own.execution_options(yield_per=7)))) == 5 * (n + 1)

    run(work, CLIENTS)
    assert db.value("SELECT count(*) FROM books") == CLIENTS * 30


def test_row_locks_lose_no_update(db: Database, run: Runner) -> None:
    db.execute("INSERT INTO authors (name, royalties) VALUES ('shared', 0)")

    def work(connection: Connection, _: int) -> None:
        for _ in range(10):
            with Session(connection) as session, session.begin():
                session.scalars(select(Author).with_for_update()).one().royalties += 1

    run(work, CLIENTS)
    assert db.value("SELECT royalties FROM authors") == CLIENTS * 10


def test_each_connection_keeps_its_isolation_level(run: Runner) -> None:
    def work(connection: Connection, client: int) -> None:
        level = ["SERIALIZABLE", "REPEATABLE READ", "READ COMMITTED"][client % 3]
        connection.execution_options(isolation_level=level)
        for _ in range(10):
            with connection.begin():
                assert connection.scalar(select(func.current_setting("transaction_isolation"))) == level.lower()

    run(work, CLIENTS)


def test_reflection_finds_the_schema(run: Runner) -> None:
    def work(connection: Connection, _: int) -> None:
        schema = inspect(connection)
        assert sorted(schema.get_table_names()) == ["authors", "books"]
        assert [column["name"] for column in schema.get_columns("books")] == ["id", "author_id", "state", "details"]
        assert [key["referred_table"] for key in schema.get_foreign_keys("books")] == ["authors"]
        assert [enum["labels"] for enum in schema.get_enums()] == [["draft", "printed"]]

    run(work, CLIENTS)
