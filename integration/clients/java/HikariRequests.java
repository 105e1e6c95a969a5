import com.zaxxer.hikari.HikariDataSource;
import java.sql.Connection;
import java.sql.SQLException;
import java.util.ArrayList;
import java.util.Scanner;

/** For each line of input, makes a request on every connection of a HikariCP pool and prints the outcomes. */
public class HikariRequests {
    public static void main(String[] arguments) throws SQLException {
        // Validates at every checkout, as it otherwise does only after half a second of idleness.
        System.setProperty("com.zaxxer.hikari.aliveBypassWindowMs", "-1");
        try (var pool = new HikariDataSource()) {
            pool.setJdbcUrl(Jdbc.URL);
            pool.setMaximumPoolSize(Jdbc.CLIENTS);
            for (var input = new Scanner(System.in); input.hasNextLine(); input.nextLine()) {
                var connections = new ArrayList<Connection>();
                for (int n = 0; n < Jdbc.CLIENTS; n++) connections.add(pool.getConnection());
                for (int n = 0; n < Jdbc.CLIENTS; n++) System.out.println(request(connections.get(n), n % 2 == 0));
            }
        }
    }

    static String request(Connection borrowed, boolean autoCommit) {
        try (var connection = borrowed) {
            connection.setAutoCommit(autoCommit);
            return (String) Jdbc.value(connection, "SELECT word FROM answer");
        } catch (SQLException error) {
            return error.getMessage().lines().findFirst().orElseThrow();
        }
    }
}
