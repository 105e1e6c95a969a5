class IndexNames < ActiveRecord::Migration[6.1]
  disable_ddl_transaction!

  def change
    add_index :accounts, :name, unique: true, algorithm: :concurrently
  end
end
