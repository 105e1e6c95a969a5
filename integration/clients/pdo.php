<?php
// PHP's PDO, as one client of several. Runs the scenario named on the command line, and prints "passed" if it does.
declare(strict_types=1);

function same(mixed $expected, mixed $actual): void
{
    if ($expected !== $actual) {
        throw new Exception('expected ' . json_encode($expected) . ', got ' . json_encode($actual));
    }
}

function sqlstateOf(callable $work): ?string
{
    try {
        $work();
        return null;
    } catch (PDOException $error) {
        return $error->errorInfo[0];
    }
}

function prepared_statements(PDO $pdo, int $client): void
{
    $insert = $pdo->prepare('INSERT INTO items (client, n) VALUES (:client, :n)');
    for ($n = 0; $n < 20; $n++) {
        $pdo->beginTransaction();
        $insert->execute(['client' => $client, 'n' => $n]);
        $n % 2 ? $pdo->rollBack() : $pdo->commit();
        same('23514', sqlstateOf(fn() => $insert->execute(['client' => $client, 'n' => -1])));
        // Every process counts its statement names from 1, and deallocates each in SQL.
        $count = $pdo->prepare("SELECT $client, count(*) FROM items WHERE client = ?");
        $count->execute([$client]);
        same([$client, intdiv($n, 2) + 1], $count->fetch(PDO::FETCH_NUM));
    }
}

function checkIds(PDO $pdo, int $client, string $table, ?string $sequence): void
{
    // Whatever others have inserted, this client has no id yet.
    same('55000', sqlstateOf(fn() => $pdo->lastInsertId($sequence)));
    $ids = [];
    for ($n = 0; $n < 30; $n++) {
        if ($n % 5 == 4) {
            $pdo->beginTransaction();
        }
        if ($n % 2) {
            $pdo->exec("INSERT INTO $table (client, n) VALUES ($client, $n)");
        } else {
            $pdo->prepare("INSERT INTO $table (client, n) VALUES (?, ?)")->execute([$client, $n]);
        }
        $ids[] = (int) $pdo->lastInsertId($sequence);
        if ($pdo->inTransaction()) {
            $pdo->commit();
        }
        same(end($ids), (int) $pdo->lastInsertId($sequence));
    }
    same($ids, $pdo->query("SELECT id FROM $table WHERE client = $client ORDER BY n")->fetchAll(PDO::FETCH_COLUMN));
}

function last_insert_id(PDO $pdo, int $client): void
{
    checkIds($pdo, $client, 'items', null);
}

function last_insert_id_of_a_sequence(PDO $pdo, int $client): void
{
    checkIds($pdo, $client, 'items', 'items_id_seq');
}

function last_insert_id_with_a_trigger(PDO $pdo, int $client): void
{
    checkIds($pdo, $client, 'audited', 'audited_id_seq');
    // The trigger drew from the log's sequence last.
    same($pdo->query("SELECT max(id) FROM log WHERE client = $client")->fetchColumn(), (int) $pdo->lastInsertId());
    same($pdo->lastInsertId(), $pdo->lastInsertId('log_id_seq'));
}

// Inserts a parent, and gives its id and a function that inserts a child whose parent is `$call`.
function parentAndLink(PDO $pdo, int $client, string $call): array
{
    $pdo->exec("INSERT INTO items (client, n) VALUES ($client, 0)");
    $link = fn() => $pdo->query("INSERT INTO links (parent) VALUES ($call) RETURNING parent")->fetchColumn();
    return [(int) $pdo->lastInsertId(), $link];
}

function currval_inside_the_next_insert(PDO $pdo, int $client): void
{
    for ($n = 0; $n < 10; $n++) {
        [$parent, $link] = parentAndLink($pdo, $client, "currval('items_id_seq')");
        same($parent, $link());
    }
}

// A known difference: PostgreSQL gives the parent's id.
function lastval_inside_the_next_insert_fails_rather_than_misleads(PDO $pdo, int $client): void
{
    for ($n = 0; $n < 10; $n++) {
        [, $link] = parentAndLink($pdo, $client, 'lastval()');
        same('55000', sqlstateOf($link));
    }
    same(0, $pdo->query('SELECT count(*) FROM links')->fetchColumn());
}

function scrolling_cursors(PDO $pdo, int $client): void
{
    for ($n = 0; $n < 3; $n++) {
        $rows = $pdo->prepare("SELECT $client * 100 + generate_series(1, 9)", [PDO::ATTR_CURSOR => PDO::CURSOR_SCROLL]);
        $rows->execute();
        same([$client * 100 + 9], $rows->fetch(PDO::FETCH_NUM, PDO::FETCH_ORI_LAST));
        same([$client * 100 + 8], $rows->fetch(PDO::FETCH_NUM, PDO::FETCH_ORI_PRIOR));
        $rows = null;
    }
}

[, $scenario, $client] = $argv;
$pdo = new PDO('pgsql:');
// Start together, however long each process took to launch.
$pdo->exec('INSERT INTO arrivals DEFAULT VALUES');
while ($pdo->query('SELECT count(*) FROM arrivals')->fetchColumn() < (int) getenv('CLIENTS')) {
    usleep(20000);
}
$scenario($pdo, (int) $client);
echo "passed\n";
