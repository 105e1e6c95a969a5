import java.sql.BatchUpdateException;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.SQLException;
import java.sql.Statement;
import java.sql.Types;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Objects;
import java.util.Random;
import java.util.concurrent.CyclicBarrier;
import java.util.concurrent.ExecutorCompletionService;
import java.util.concurrent.Executors;
import org.postgresql.PGConnection;
import org.postgresql.PGStatement;

/** The JDBC driver. Runs the scenario named on the command line, and prints "passed" if it does. */
public class Jdbc {
    static final int CLIENTS = Integer.parseInt(System.getenv("CLIENTS"));
    static final String URL = "jdbc:postgresql://%s:%s/%s?user=%s&password=%s".formatted(
            List.of("PGHOST", "PGPORT", "PGDATABASE", "PGUSER", "PGPASSWORD").stream().map(System::getenv).toArray());
    static final CyclicBarrier EVERYONE = new CyclicBarrier(CLIENTS);

    interface Scenario {
        void run(Connection connection, int client) throws Exception;
    }

    public static void main(String[] arguments) throws Exception {
        Scenario scenario = switch (arguments[0]) {
            case "prepare_threshold" -> Jdbc::prepareThreshold;
            case "schema_change" -> Jdbc::schemaChange;
            case "batches" -> Jdbc::batches;
            case "large_objects" -> Jdbc::largeObjects;
            case "fetch_size" -> Jdbc::fetchSize;
            case "connection_properties" -> Jdbc::connectionProperties;
            default -> throw new IllegalArgumentException(arguments[0]);
        };
        try (var connection = DriverManager.getConnection(URL)) {
            execute(connection, "CREATE TABLE items (id serial, client int, n int CHECK (n >= 0), body oid)");
        }
        var threads = Executors.newCachedThreadPool();
        var results = new ExecutorCompletionService<Void>(threads);
        for (int n = 0; n < CLIENTS; n++) {
            int client = n;
            results.submit(() -> {
                try (var connection = DriverManager.getConnection(URL)) {
                    EVERYONE.await();
                    scenario.run(connection, client);
                    EVERYONE.await();
                }
                return null;
            });
        }
        try {
            for (int n = 0; n < CLIENTS; n++) results.take().get();
        } finally {
            threads.shutdownNow();
        }
        System.out.println("passed");
    }

    static void prepareThreshold(Connection connection, int client) throws SQLException {
        try (var select = connection.prepareStatement("SELECT " + client + " * 1000 + ?")) {
            for (int n = 0; n < 30; n++) {
                connection.setAutoCommit(n % 3 > 0);
                // A change of type makes the driver close its statement and prepare another.
                if (n < 20) select.setInt(1, n);
                else select.setLong(1, n);
                var rows = select.executeQuery();
                rows.next();
                same(client * 1000L + n, rows.getLong(1));
                same(n < 20 ? "int4" : "int8", rows.getMetaData().getColumnTypeName(1));
            }
            same(true, select.unwrap(PGStatement.class).isUseServerPrepare());
        }
    }

    static void schemaChange(Connection connection, int client) throws Exception {
        try (var select = connection.prepareStatement("SELECT * FROM items")) {
            for (int n = 0; n < 8; n++) same(4, select.executeQuery().getMetaData().getColumnCount());
            if (EVERYONE.await() == 0) execute(connection, "ALTER TABLE items ADD note text");
            EVERYONE.await();
            for (int n = 0; n < 8; n++) same(5, select.executeQuery().getMetaData().getColumnCount());
        }
    }

    static void batches(Connection connection, int client) throws SQLException {
        connection.setAutoCommit(false);
        var text = "INSERT INTO items (client, n) VALUES (" + client + ", ?)";
        var keys = new ArrayList<Integer>();
        try (var insert = connection.prepareStatement(text, Statement.RETURN_GENERATED_KEYS)) {
            for (int round = 0; round < 3; round++) {
                for (int n = 0; n < 400; n++) {
                    insert.setInt(1, round == 1 && n == 300 ? -1 : n);
                    insert.addBatch();
                }
                try {
                    same(400, Arrays.stream(insert.executeBatch()).sum());
                    for (var rows = insert.getGeneratedKeys(); rows.next(); ) keys.add(rows.getInt("id"));
                    connection.commit();
                } catch (BatchUpdateException error) {
                    same(List.of(1, "23514"), List.of(round, error.getSQLState()));
                    connection.rollback();
                }
            }
        }
        same(800, keys.size());
        var own = "SELECT array_agg(id ORDER BY id) FROM items WHERE client = " + client;
        same(keys, List.of((Integer[]) ((java.sql.Array) value(connection, own)).getArray()));
        connection.commit();
    }

    static void largeObjects(Connection connection, int client) throws SQLException {
        connection.setAutoCommit(false);
        var body = new byte[300_000];
        new Random(client).nextBytes(body);
        try (var insert = connection.prepareStatement("INSERT INTO items (client, body) VALUES (" + client + ", ?)")) {
            insert.setBlob(1, new java.io.ByteArrayInputStream(body));
            insert.executeUpdate();
        }
        connection.commit();
        long oid = (Long) value(connection, "SELECT body FROM items WHERE client = " + client);
        connection.commit();
        // Here a function call, not a statement, opens the transaction.
        var objects = connection.unwrap(PGConnection.class).getLargeObjectAPI();
        try (var object = objects.open(oid)) {
            same(true, Arrays.equals(body, object.read(body.length + 1)));
        }
        connection.commit();
        connection.setAutoCommit(true);
        objects.delete(oid);
        same(0L, value(connection, "SELECT count(*) FROM pg_largeobject_metadata WHERE oid = " + oid));
    }

    static void fetchSize(Connection connection, int client) throws SQLException {
        connection.setAutoCommit(false);
        try (var select = connection.prepareStatement("SELECT ? + n FROM generate_series(0, 199) n")) {
            select.setFetchSize(30);
            select.setInt(1, client);
            for (int round = 0; round < 8; round++) {
                // Half the portals are left unfinished; the driver closes them in a later transaction.
                try (var rows = select.executeQuery()) {
                    for (int n = 0; n < (round % 2 == 0 ? 200 : 50); n++) {
                        same(true, rows.next());
                        same(client + n, rows.getInt(1));
                    }
                }
                connection.commit();
            }
        }
    }

    static void connectionProperties(Connection connection, int client) throws SQLException {
        int level = client % 2 == 0 ? Connection.TRANSACTION_SERIALIZABLE : Connection.TRANSACTION_REPEATABLE_READ;
        execute(connection, "CREATE SCHEMA s" + client);
        connection.setSchema("s" + client);
        execute(connection, "CREATE FUNCTION own() RETURNS int RETURN " + client);
        connection.setTransactionIsolation(level);
        connection.setClientInfo("ApplicationName", "client " + client);
        for (int n = 0; n < 8; n++) {
            same(true, connection.isValid(0));
            same(List.of("s" + client, level), List.of(connection.getSchema(), connection.getTransactionIsolation()));
            same("client " + client, connection.getClientInfo("ApplicationName"));
            same("client " + client, value(connection, "SHOW application_name"));
            try (var call = connection.prepareCall("{? = call own()}")) {
                call.registerOutParameter(1, Types.INTEGER);
                call.execute();
                same(client, call.getInt(1));
            }
        }
        same(true, connection.getMetaData().getColumns(null, "public", "items", "body").next());
    }

    static void execute(Connection connection, String text) throws SQLException {
        try (var statement = connection.createStatement()) {
            statement.execute(text);
        }
    }

    static Object value(Connection connection, String query) throws SQLException {
        try (var statement = connection.createStatement(); var rows = statement.executeQuery(query)) {
            rows.next();
            return rows.getObject(1);
        }
    }

    static void same(Object expected, Object actual) {
        if (!Objects.equals(expected, actual)) throw new AssertionError("expected " + expected + ", got " + actual);
    }
}
