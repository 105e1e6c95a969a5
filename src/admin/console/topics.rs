//! What can be shown. PgBouncer's topics have the columns and types of its version 1.25.

use super::table::{Columns, Row, row};
use super::{Console, connections, inventory, stats};
use crate::protocol::{PgError, code};

const VERSION: &str = concat!("pgsluice ", env!("CARGO_PKG_VERSION"));

/// What a client is told at login. Drivers refuse a server whose version is as low as our own.
pub const PARAMETERS: [(&str, &str); 8] = [
    ("server_version", concat!("18.0 (pgsluice ", env!("CARGO_PKG_VERSION"), ")")),
    ("server_encoding", "UTF8"),
    ("client_encoding", "UTF8"),
    ("DateStyle", "ISO, MDY"),
    ("TimeZone", "UTC"),
    ("integer_datetimes", "on"),
    ("standard_conforming_strings", "on"),
    ("is_superuser", "off"),
];

pub struct Topic {
    name: &'static str,
    /// Empty for one that SHOW HELP leaves out.
    about: &'static str,
    pub columns: Columns,
    pub rows: fn(&Console) -> Vec<Row>,
}

const fn topic(
    name: &'static str,
    about: &'static str,
    rows: fn(&Console) -> Vec<Row>,
    columns: &'static str,
) -> Topic {
    Topic { name, about, columns: Columns(columns), rows }
}

macro_rules! socket_columns {
    ($($more:literal)?) => {
        concat!(
            "type user database replication state addr port:int local_addr local_port:int connect_time request_time \
             wait:int wait_us:int close_needed:int ptr link remote_pid:int tls application_name \
             prepared_statements:int id:int ",
            $($more)?
        )
    };
}

const CONNECTION: &str = socket_columns!();
const SOCKET: &str = socket_columns!(
    "recv_pos:int pkt_pos:int pkt_remain:int send_pos:int send_remain:int pkt_avail:int send_avail:int"
);
const POOLS: &str = "database user cl_active:int cl_waiting:int cl_active_cancel_req:int cl_waiting_cancel_req:int \
    sv_active:int sv_active_cancel:int sv_being_canceled:int sv_idle:int sv_used:int sv_tested:int sv_login:int \
    maxwait:int maxwait_us:int pool_mode load_balance_hosts";
/// The last column here and in `STATS` is an older PgBouncer's, which Debian 12's exporter cannot do without.
const DATABASES: &str = "name host port:int database force_user pool_size:int min_pool_size:int reserve_pool_size:int \
    server_lifetime:int pool_mode load_balance_hosts max_connections:int current_connections:int \
    max_client_connections:int current_client_connections:int paused:int disabled:int reserve_pool:int";
const USERS: &str = "name pool_size reserve_pool_size pool_mode max_user_connections:int current_connections:int \
    max_user_client_connections:int current_client_connections:int";
const STATS: &str = "database total_server_assignment_count:numeric total_xact_count:numeric \
    total_query_count:numeric total_received:numeric total_sent:numeric total_xact_time:numeric \
    total_query_time:numeric total_wait_time:numeric total_client_parse_count:numeric \
    total_server_parse_count:numeric total_bind_count:numeric avg_server_assignment_count:numeric \
    avg_xact_count:numeric avg_query_count:numeric avg_recv:numeric avg_sent:numeric avg_xact_time:numeric \
    avg_query_time:numeric avg_wait_time:numeric avg_client_parse_count:numeric avg_server_parse_count:numeric \
    avg_bind_count:numeric total_requests:numeric";

macro_rules! stats_columns {
    ($more:literal) => {
        concat!(
            "database server_assignment_count:numeric xact_count:numeric query_count:numeric bytes_received:numeric \
             bytes_sent:numeric xact_time:numeric query_time:numeric wait_time:numeric ",
            $more
        )
    };
}

const STATS_TOTALS: &str = stats_columns!("client_parse_count:numeric server_parse_count:numeric bind_count:numeric");
const STATS_AVERAGES: &str =
    stats_columns!("avg_client_parse_count:numeric avg_server_parse_count:numeric avg_bind_count:numeric");
const PEER_POOLS: &str =
    "peer_id:int cl_active_cancel_req:int cl_waiting_cancel_req:int sv_active_cancel:int sv_login:int";
const FDS: &str = "fd:int task user database addr port:int cancel:bigint link:int client_encoding std_strings \
    datestyle timezone password scram_client_key:bytea scram_server_key:bytea";
const QUEUES: &str = "database user waiting:int queued:int held_by longest_wait_us:bigint leased:int \
    concurrency_limit:int pool_size:int max_length:int max_wait_us:bigint";
const HOSTS: &str =
    "name address role timeline:bigint lag_us:bigint up in_use connections:int budget:int instances:int";
const SHAPES: &str = "database shape runs:bigint total_time_us:bigint avg_time_us:bigint";

fn nothing(_: &Console) -> Vec<Row> {
    Vec::new()
}

static TOPICS: &[Topic] = &[
    topic("help", "this list", help, "command description"),
    topic("config", "the settings in force", inventory::config, "key value default changeable"),
    topic("databases", "each database's settings and counts", inventory::databases, DATABASES),
    topic("pools", "each pool's clients and backends", connections::pools, POOLS),
    topic("clients", "each client", connections::clients, CONNECTION),
    topic("servers", "each backend", connections::servers, CONNECTION),
    topic("sockets", "clients and backends", connections::sockets, SOCKET),
    topic("active_sockets", "those that are not idle", connections::active_sockets, SOCKET),
    topic("users", "each user's settings and counts", inventory::users, USERS),
    topic("stats", "each database's totals and averages", stats::stats, STATS),
    topic("stats_totals", "only the totals", stats::stats_totals, STATS_TOTALS),
    topic("stats_averages", "only the averages", stats::stats_averages, STATS_AVERAGES),
    topic("totals", "the same for all databases together", stats::totals, "name value:numeric"),
    topic("lists", "counts of the above", inventory::lists, "list items:int"),
    topic("state", "whether everything is paused", inventory::state, "key value"),
    topic("peers", "where cancels are passed on to", inventory::peers, "peer_id:int host port:int pool_size:int"),
    topic("version", "the pooler's version", |_| vec![row![VERSION]], "version"),
    topic("queues", "who waits in each pool, and for what", connections::queues, QUEUES),
    topic("breakers", "each host's breaker", inventory::breakers, "name state forced up"),
    topic("hosts", "each host's role, lag and budget", inventory::hosts, HOSTS),
    topic("shapes", "the statements that use the most backend time", inventory::shapes, SHAPES),
    topic(
        "pins",
        "who keeps a backend, and why",
        connections::pins,
        "database user id:int remote_pid:int reason since",
    ),
    topic("cache", "what is cached", inventory::cache, "database user entries:bigint expired:bigint bytes:bigint"),
    // PgBouncer's internals, which have no counterpart here.
    topic("peer_pools", "", nothing, PEER_POOLS),
    topic("mem", "", nothing, "name size:int used:int free:int memtotal:int"),
    topic("dns_hosts", "", nothing, "hostname ttl:bigint addrs"),
    topic("dns_zones", "", nothing, "zonename serial:bigint count:int"),
    topic("fds", "", nothing, FDS),
    // Drivers ask for these.
    topic("default_transaction_isolation", "", |_| vec![row!["read committed"]], "default_transaction_isolation"),
    topic("transaction isolation level", "", |_| vec![row!["read committed"]], "transaction_isolation"),
    topic("standard_conforming_strings", "", |_| vec![row!["on"]], "standard_conforming_strings"),
    topic("client_encoding", "", |_| vec![row!["UTF8"]], "client_encoding"),
    topic("datestyle", "", |_| vec![row!["ISO, MDY"]], "DateStyle"),
    topic("timezone", "", |_| vec![row!["UTC"]], "TimeZone"),
];

const CONTROLS: [(&str, &str); 13] = [
    ("PAUSE [database]", "hold new transactions, and wait until the backends have closed"),
    ("RESUME [database]", "undo PAUSE or KILL"),
    ("DISABLE database", "refuse new clients"),
    ("ENABLE database", "undo DISABLE"),
    ("RECONNECT [database]", "replace each backend when it comes free"),
    ("WAIT_CLOSE [database]", "wait until RECONNECT or RELOAD has replaced them"),
    ("KILL [database]", "disconnect the clients, and pause"),
    ("KILL_CLIENT id", "disconnect one client"),
    ("RELOAD", "read the settings again"),
    ("SET key = value", "change a setting until the next reload"),
    ("BREAKER OPEN|CLOSE|AUTO [name]", "force a breaker, or let it decide again"),
    ("CLEAR CACHE [database]", "drop cached results"),
    ("SHUTDOWN [WAIT_FOR_CLIENTS|WAIT_FOR_SERVERS]", "exit"),
];

fn help(_: &Console) -> Vec<Row> {
    let topics = TOPICS.iter().filter(|topic| !topic.about.is_empty());
    let shows = topics.map(|topic| row![format!("SHOW {}", topic.name.to_uppercase()), topic.about]);
    shows.chain(CONTROLS.map(|(command, about)| row![command, about])).collect()
}

pub fn find(name: &str) -> Result<&'static Topic, PgError> {
    TOPICS.iter().find(|topic| topic.name == name).ok_or_else(|| {
        PgError::error(code::SYNTAX_ERROR, format_args!("the console cannot show \"{}\"", name.escape_debug()))
            .with_hint("SHOW HELP lists what it can.")
    })
}
