import java.sql.DriverManager;

/** Reads the console ten times, which takes the driver from text results to a named statement and binary ones. */
public class Console {
    public static void main(String[] arguments) throws Exception {
        try (var connection = DriverManager.getConnection(Jdbc.URL);
                var statement = connection.prepareStatement("SHOW STATS")) {
            for (int n = 0; n < 10 && connection.isValid(10); n++) {
                try (var rows = statement.executeQuery()) {
                    rows.next();
                    System.out.println(rows.getString("database") + " " + rows.getLong("total_xact_count"));
                }
            }
        }
    }
}
