# ActiveRecord. Runs the scenario named on the command line, and prints "passed" if it does.
require "active_record"

CLIENTS = Integer(ENV.fetch("CLIENTS"))
ActiveRecord::Base.establish_connection(adapter: "postgresql", database: ENV.fetch("PGDATABASE"), pool: CLIENTS + 1)
ActiveRecord::Migration.verbose = false

class Account < ActiveRecord::Base; end

def same(expected, actual)
  raise "expected #{expected.inspect}, got #{actual.inspect}" unless expected == actual
end

def raises(kind)
  yield
rescue kind
  nil
else
  raise "expected #{kind}"
end

def migrator
  ActiveRecord::MigrationContext.new(File.join(__dir__, "migrations"), ActiveRecord::SchemaMigration)
end

def with_each_client
  threads = Array.new(CLIENTS) { |client| Thread.new { Account.connection_pool.with_connection { yield client } } }
  threads.each(&:join)
end

def migrations
  migrator.migrate(1)
  lock = ActiveRecord::Migrator.new(:up, [], ActiveRecord::SchemaMigration).send(:generate_migrator_advisory_lock_id)
  rival = PG.connect
  same "t", rival.exec("SELECT pg_try_advisory_lock(#{lock})").getvalue(0, 0)
  raises(ActiveRecord::ConcurrentMigrationError) { migrator.migrate }
  same "t", rival.exec("SELECT pg_advisory_unlock(#{lock})").getvalue(0, 0)

  # Other traffic shuffles the backends between the taking of the lock and its release.
  busy = true
  traffic = Thread.new { with_each_client { same 0, Account.count while busy } }
  migrator.migrate
  busy = false
  traffic.join
  same [2, ["index_accounts_on_name"]], [migrator.current_version, Account.connection.indexes(:accounts).map(&:name)]
  migrator.rollback(2)
  same false, Account.connection.table_exists?(:accounts)
end

def models
  migrator.migrate
  shared = Account.create!(name: "shared")
  with_each_client do |client|
    8.times do |n|
      account = Account.create!(name: "#{client}-#{n}", details: { "client" => client })
      same({ "client" => client }, Account.find(account.id).details)
      Account.transaction do
        raises(ActiveRecord::RecordNotUnique) do
          Account.transaction(requires_new: true) { Account.create!(name: "shared") }
        end
        locked = Account.lock.find(shared.id)
        locked.update!(balance: locked.balance + 1)
      end
      same "UTC", Account.connection.select_value("SHOW timezone")
      Account.connection.reset! if n == 4
    end
  end
  same [CLIENTS * 8 + 1, CLIENTS * 8], [Account.count, shared.reload.balance]
end

def schema_change
  migrator.migrate
  id = Account.create!(name: "old").id
  with_each_client { same "old", Account.find(id).name }
  Account.connection.add_column :accounts, :note, :text, default: "new"
  # Each connection's prepared statement is stale now, which the adapter learns from the error's source function.
  with_each_client { same "new", Account.find(id)["note"] }
end

send(ARGV.fetch(0))
puts "passed"
